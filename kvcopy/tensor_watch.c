/* Asks OpenVINO whether tensors have moved, without the cost of its Python binding. */
#include <stddef.h>

#include "kernel.h"

static int equals(const kv_vector *actual, const size_t *expected, size_t length)
{
    if ((size_t)(actual->end - actual->begin) != length)
        return 0;
    for (size_t i = 0; i < length; i++)
        if (actual->begin[i] != expected[i])
            return 0;
    return 1;
}

int kv_tensors_changed(const kv_tensor_accessors *ask, const kv_tensor_state *states, size_t count)
{
    for (const kv_tensor_state *state = states; state < states + count; state++) {
        if (!equals(ask->shape(state->tensor), state->shape, state->rank) ||
            ask->data(state->tensor) != state->data)
            return 1;
        /* A region of interest keeps its shape but follows its parent's strides. */
        kv_vector strides = ask->strides(state->tensor);
        int same = equals(&strides, state->strides, state->rank);
        ask->release(strides.begin);
        if (!same)
            return 1;
    }
    return 0;
}

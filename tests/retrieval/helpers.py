"""Retrieval folders with random layers, which tell a wrong neighbour or shift at once."""

from random import Random

import numpy as np
import torch

from pipeline import Embedder, StaticLLMPipeline
from pipeline.device.tables import Tables, signature_ids
from pipeline.graph.retro_file import LAYERS_FILE, Retrofit
from pipeline.graph.spec import RetroShape
from pipeline.retrieval.passages import PADDING, chunks_of, write_passages
from pipeline.tuning.retro_network import RetroNetwork, layers_for
from tests.engine.helpers import engine_of
from tests.support.checkpoints import CORPUS

CHUNK = 8


def documents(count, words=60):
    vocabulary = CORPUS.split()
    return {
        f"notes/{n}.txt": " ".join(Random(n).choices(vocabulary, k=words)) for n in range(count)
    }


def random_network(shape, gate=1.0):
    torch.manual_seed(0)
    network = RetroNetwork(shape).requires_grad_(False)
    for parameter in network.parameters():
        parameter += torch.randn_like(parameter) * (0.3 if parameter.ndim == 1 else 0.15)
    network.embeddings[:-1] = torch.randn(shape.vocabulary, shape.width)
    for layer in network.decoder:
        layer.unit *= gate
    return network


def write_folder(folder, model, embedding_model, gate=1.0):
    """Returns the network that it holds."""
    folder.mkdir(exist_ok=True)
    with StaticLLMPipeline(model, "CPU") as llm, Embedder(embedding_model, "CPU") as embedder:
        executor = engine_of(llm).executor
        tables, geometry = Tables(executor.graphs, executor.weights), executor.graphs.geometry
        layers = layers_for(len(geometry.mixers))
        shape = RetroShape(
            geometry.hidden_size, tables.vocabulary, layers, 16, 4, 2, CHUNK, 2 * CHUNK
        )
        chunks = {name: chunks_of(llm.encode(text), CHUNK) for name, text in documents(4).items()}
        texts = [llm.decode(each[each != PADDING]) for each in np.concatenate([*chunks.values()])]
        write_passages(folder, chunks, embedder.embed(texts), embedder, str(embedding_model))
        network, signature = (
            random_network(shape, gate),
            tables.output_rows(signature_ids(shape.vocabulary)),
        )
        file = folder / LAYERS_FILE
        Retrofit(shape, network.tensors(), signature, {"model": llm.name}, file).write(file)
    return network

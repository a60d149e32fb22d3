"""docs/models.md says what the recipes say."""

from tests.support.recipes import PROJECT, RECIPES


def row_for(recipe):
    real = "".join(f"; real ({hub_id})" for hub_id in recipe.checked_on_real_weights)
    cells = [recipe.name, ", ".join(recipe.features), f"tiny random{real}", recipe.hub_ids[0]]
    return f"| {' | '.join(cells)} |"


def test_the_support_table_follows_the_recipes():
    page = (PROJECT / "docs" / "models.md").read_text("utf-8")
    section = page.partition("## Supported families")[2].partition("\n## ")[0]
    _, _, *rows = (line for line in section.splitlines() if line.startswith("|"))
    assert rows == [row_for(recipe) for recipe in RECIPES.values()]

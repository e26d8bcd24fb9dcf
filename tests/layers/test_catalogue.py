import runpy
from pathlib import Path


def test_the_catalogue_is_current():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "generate_layer_catalogue.py"))
    page = script["PAGE"].read_text(encoding="utf-8")
    assert page == script["catalogue"](), "run scripts/generate_layer_catalogue.py"

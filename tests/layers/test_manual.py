import re
from pathlib import Path

from caffelite.layers import base


def test_the_examples_of_writing_a_layer_run(monkeypatch):
    monkeypatch.setattr(base, "_registry", {name: base._registry[name] for name in base.layer_type_list()})
    page = (Path(__file__).parents[2] / "docs" / "writing-a-layer.md").read_text(encoding="utf-8")
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert {"QuickGELU", "RMSNorm", "RunningSum"} <= set(base.layer_type_list())

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "coming-from-caffe.md"


def test_the_examples_for_caffe_users_run():
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})

"""What NumPy, OpenCV and PyYAML have dropped since Caffe's time. Code that works without these works the same."""

import math
from functools import wraps
from typing import Any

_NUMPY_BUILTINS = {
    "float": float, "int": int, "complex": complex, "object": object, "str": str, "unicode": str, "math": math,
    "NINF": -math.inf,
}  # fmt: skip
_NUMPY_RENAMED = {
    "float_": "float64", "complex_": "complex128", "string_": "bytes_", "unicode_": "str_", "bool8": "bool_",
    "int0": "intp", "uint0": "uintp", "Inf": "inf", "Infinity": "inf", "infty": "inf", "PINF": "inf", "NaN": "nan",
    "NAN": "nan", "product": "prod", "cumproduct": "cumprod", "alltrue": "all", "sometrue": "any", "round_": "round",
    "row_stack": "vstack", "trapz": "trapezoid", "mat": "asmatrix",
}  # fmt: skip


def restore_numpy(np: Any) -> None:
    """`np.float` and its kin, `fromstring` on binary data, and `loadtxt` on whole lines."""
    text_only_fromstring, strict_loadtxt = np.fromstring, np.loadtxt

    def asscalar(a: Any) -> Any:
        return a.item()

    def asfarray(a: Any, dtype: Any = float) -> Any:
        return np.asarray(a, dtype if np.issubdtype(dtype, np.inexact) else float)

    def in1d(ar1: Any, ar2: Any, *options: Any, **named: Any) -> Any:
        return np.isin(ar1, ar2, *options, **named).ravel()

    @wraps(text_only_fromstring)
    def fromstring(string: Any, dtype: Any = float, count: int = -1, sep: str = "", **named: Any) -> Any:
        if sep:
            return text_only_fromstring(string, dtype, count, sep=sep, **named)
        return np.frombuffer(string, dtype, count, **named).copy()

    @wraps(strict_loadtxt)
    def loadtxt(*arguments: Any, **named: Any) -> Any:
        if named.get("delimiter") == "\n":
            named["delimiter"] = "\0"  # which no line of text holds either
        return strict_loadtxt(*arguments, **named)

    functions = {function.__name__: function for function in (asscalar, asfarray, in1d)}
    renamed = {old: getattr(np, new) for old, new in _NUMPY_RENAMED.items()}
    for name, value in (_NUMPY_BUILTINS | renamed | functions).items():
        vars(np).setdefault(name, value)
    np.fromstring, np.loadtxt = fromstring, loadtxt


def restore_opencv(cv2: Any) -> None:
    """The readers of Caffe's and Darknet's files. An OpenCV that has them is spared the import of caffelite's."""
    if hasattr(cv2, "dnn") and not hasattr(cv2.dnn, "readNetFromCaffe"):
        from caffelite import dnn

        dnn.install()


def restore_yaml(yaml: Any) -> None:
    """`yaml.load(text)` without a loader, with which Python layers read their `param_str`. PyYAML 5 chose this one."""
    needing_loader = yaml.load

    @wraps(needing_loader)
    def load(stream: Any, Loader: Any = yaml.FullLoader) -> Any:
        return needing_loader(stream, Loader)

    yaml.load = load

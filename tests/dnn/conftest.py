import pytest


@pytest.fixture
def cv2():
    module = pytest.importorskip("cv2")
    if not module.__version__.startswith("4."):
        pytest.skip("the reference is OpenCV 4, which still reads Caffe's files")
    return module

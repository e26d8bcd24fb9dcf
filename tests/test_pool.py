import os
import subprocess
import sys
import threading

import pytest

from caffelite.pool import Pool

AFTER_MAIN = """
import threading

def work():
    threading.main_thread().join()
    import caffelite as caffe
    from caffelite import datasets
    from PIL import Image

    for number in range(8):
        Image.new("RGB", (4, 4), number).save(f"{number}.png")
    open("list.txt", "w").write("".join(f"{number}.png {number % 2}\\n" for number in range(8)))
    datasets.convert_imageset(".", "list.txt", "db", datasets.ImageFormat(encoded=True))
    solver = caffe.get_solver('''base_lr: 0.001 lr_policy: "fixed" net_param {
        layer { name: "a" type: "ImageData" top: "a" top: "l" image_data_param { source: "list.txt" batch_size: 4 } }
        layer { name: "b" type: "Data" top: "b" data_param { source: "db" batch_size: 4 } }
        layer { name: "x" type: "Eltwise" bottom: "a" bottom: "b" top: "x" }
        layer { name: "y" type: "InnerProduct" bottom: "x" top: "y" inner_product_param { num_output: 2 } }
        layer { name: "loss" type: "SoftmaxWithLoss" bottom: "y" bottom: "l" top: "loss" } }''')
    solver.step(20)
    print(solver.iter)

threading.Thread(target=work).start()
"""


def test_results_and_errors_come_in_order():
    with Pool(2, "test") as pool:
        quotients = pool.map(lambda divisor: 8 // divisor, [1, 2, 0])
        assert (next(quotients), next(quotients)) == (8, 4)
        with pytest.raises(ZeroDivisionError):
            next(quotients)


def test_the_threads_end_with_a_pool_that_is_dropped():
    pool = Pool(2, "test")
    thread = pool.submit(threading.current_thread).result()
    del pool
    thread.join(60)
    assert not thread.is_alive()


def test_a_thread_converts_and_trains_after_the_main_one_has_ended(tmp_path):
    variables = os.environ | {"CAFFELITE_THREADS": "2"}
    command = [sys.executable, "-c", AFTER_MAIN]
    assert subprocess.check_output(command, cwd=tmp_path, env=variables, text=True, timeout=120) == "20\n"

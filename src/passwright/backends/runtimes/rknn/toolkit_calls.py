"""What runs in the toolkit's own Python. Only each function's source gets there, so each imports what it uses."""

# mypy: ignore-errors


def version():
    from importlib import metadata

    return metadata.version("rknn-toolkit2")


def build(number, model, platform, output, seconds, released):
    """Compile a model, and keep it under the `number`. Gives the toolkit's log, and why it failed if it did."""
    import ctypes
    import os
    import signal
    import sys
    import tempfile

    from rknn.api import RKNN

    built, home, problem = globals().setdefault("built", {}), os.getcwd(), None  # noqa: PTH109
    for each in released:
        built.pop(each, None)
    # Placement and cycles are only in the verbose log, and that mode writes copies of the model where it runs.
    with tempfile.TemporaryDirectory(dir=os.path.dirname(model)) as folder, tempfile.TemporaryFile() as log:  # noqa: PTH120
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        os.chdir(folder)
        tempfile.tempdir = folder
        signal.alarm(seconds)  # some of its rewrites undo each other for ever
        try:
            toolkit = RKNN(verbose=True)
            failed = toolkit.config(target_platform=platform) or toolkit.load_onnx(model)
            failed = failed or toolkit.build(do_quantization=False) or (output and toolkit.export_rknn(output))
            if failed or toolkit.init_runtime():
                problem = ""
            else:
                built[number] = toolkit
        except Exception as error:
            problem = str(error).strip().splitlines()[-1] if str(error).strip() else type(error).__name__
        finally:
            signal.alarm(0)
            os.chdir(home)
            tempfile.tempdir = None
        sys.stdout.flush()
        sys.stderr.flush()
        ctypes.CDLL(None).fflush(None)
        log.seek(0)
        text = log.read().decode(errors="replace")
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), 1)
            os.dup2(nowhere.fileno(), 2)
    return text, problem


def simulate(number, inputs):
    """Arrays go both ways as `.npy` bytes, as the two Pythons may have NumPys that can't read each other's pickles."""
    import io

    import numpy as np

    arrays, results = [np.load(io.BytesIO(each)) for each in inputs], []
    for result in globals()["built"][number].inference(arrays, data_format=["nchw"] * len(arrays)):
        np.save(file := io.BytesIO(), result)
        results.append(file.getvalue())
    return results

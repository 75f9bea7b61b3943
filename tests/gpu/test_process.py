"""What a process sees when the GPU is missing, when it forks, and when it ends."""

from types import SimpleNamespace

import pytest

import jitgrad as jg
from jitgrad.errors import DeviceError
from jitgrad.gpu import driver
from tests.cpu.kernels import run_script
from tests.gpu import simulator

pytestmark = pytest.mark.cpu_only


def failing(error):
    def fail(*arguments):
        raise error

    return fail


def pycuda_with(**changes):
    return lambda name: SimpleNamespace(**vars(simulator.PYCUDA) | changes)


PASCAL = SimpleNamespace(name=lambda: "Tesla P100", compute_capability=lambda: (6, 0))
FAULTS = {
    r"needs pycuda: pip install 'jitgrad\[cuda\]'": failing(ModuleNotFoundError("pycuda")),
    "needs an NVIDIA driver.*libcuda": failing(ImportError("libcuda.so.1: cannot open shared object file")),
    "not available: .*no CUDA-capable device": pycuda_with(init=failing(simulator.Error("no CUDA-capable device"))),
    "'spawn'": pycuda_with(init=failing(simulator.Error("cuInit failed: initialization error"))),
    "Tesla P100 has compute capability 6.0": pycuda_with(Device=lambda number: PASCAL),
    "driver is for CUDA 11": pycuda_with(get_driver_version=lambda: 11_080),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_missing_card_is_a_clear_error_at_the_line_that_asks_for_it(message, monkeypatch):
    monkeypatch.setattr(driver._Process, "driver", None)
    monkeypatch.setattr(driver, "import_module", FAULTS[message])
    monkeypatch.setattr(driver.ctypes, "CDLL", lambda name: None)
    x = jg.Tensor([1.0])
    for use in (lambda: x.to("cuda"), lambda: jg.zeros(3, device="cuda"), lambda: jg.synchronize("cuda")):
        with pytest.raises(DeviceError, match=message):
            use()
    monkeypatch.undo()
    assert (x + 1).item() == 2


def test_the_cpu_imports_nothing_of_the_gpu_and_ptx_needs_no_pycuda():
    run_script("""
        import sys
        import jitgrad as jg

        x = jg.ones(8, 8) + 1
        assert x.sum().item() == 128 and not any(name.startswith("jitgrad.gpu") for name in sys.modules)
        assert ".target sm_90a" in jg.inspect_ir(lambda x: x.exp().sum(), x, level="target", target="sm_90a")
        assert "pycuda" not in sys.modules
    """)


@pytest.fixture
def run_on_card(request):
    simulate = "import pytest, tests.gpu.simulator as s; s.install(pytest.MonkeyPatch())"
    start = f"""
        import sys
        import jitgrad as jg
        {"" if request.config.getoption("device") == "cuda" else simulate}
        x, double = jg.ones(100, device="cuda"), jg.jit(lambda x: x * 2)
        assert all(double(x).sum().item() == 200 for _ in range(3))
    """
    return lambda script: run_script(start + script)


def test_a_forked_child_gets_an_error_and_keeps_the_cpu(run_on_card):
    run_on_card("""
        if not (child := os.fork()):
            for use in (x.numpy, lambda: double(x), lambda: jg.Tensor([1], device="cuda")):
                try:
                    use()
                    sys.exit(1)
                except jg.errors.DeviceError as error:
                    assert "forked" in str(error)
            del x, double
            sys.exit(jg.ones(3).sum().item() != 3)
        assert os.waitpid(child, 0)[1] == 0 and double(x).sum().item() == 200
    """)


def test_the_exit_is_clean_with_work_queued_and_threads_at_work(run_on_card):
    run_on_card("""
        def work(count):
            for _ in range(count):
                double(x).numpy()

        threading.Thread(target=work, args=(10,)).start()
        threading.Thread(target=work, args=(10**9,), daemon=True).start()
        results = [double(x) for _ in range(100)]
    """)


def test_ctrl_c_stops_a_loop_and_the_card_goes_on(run_on_card):
    run_on_card("""
        spin = jg.jit(lambda x, limit: jg.while_loop(lambda x: x.sum() < limit, lambda x: abs(x), x))
        spin(x, jg.Tensor(0.0))
        threading.Timer(0.2, signal.raise_signal, (signal.SIGINT,)).start()
        try:
            spin(x, jg.Tensor(1e9))
        except KeyboardInterrupt:
            assert double(x).sum().item() == 200
    """)

"""The errors of jitgrad's own. Bad input otherwise raises Python's: TypeError, ValueError, IndexError, MemoryError."""


class CompilerError(RuntimeError):
    """The compiler broke one of its own rules: a fault in jitgrad or in a pass, never in the user's data."""


class ScheduleError(ValueError):
    """A schedule does not fit its kernel."""


class TracingError(TypeError):
    """Python asked for a value that exists only when the compiled function runs."""


class LateInterrupt(KeyboardInterrupt):
    """Ctrl-C, once a call has been queued on the GPU: its writes will happen all the same."""


class DistributedError(RuntimeError):
    """MPI cannot be used, or the ranks have called different collectives."""


class DeviceError(RuntimeError):
    """A device cannot be used, or an operation was given tensors that lie on different ones."""

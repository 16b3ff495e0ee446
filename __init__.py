"""vlpt-std as a library: `vlpt_std.load(path)` returns a detector. Nothing is imported until then."""


def __getattr__(name: str) -> object:
    if name == "load":
        from predict import load

        return load
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

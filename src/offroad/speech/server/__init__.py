"""`offroad serve`. It is private: docs/serving.md describes what it does over HTTP."""

from importlib.util import find_spec

for _name in ("av", "fastapi", "msgpack", "prometheus_client", "python_multipart", "uvicorn"):
    if find_spec(_name) is None:
        raise ModuleNotFoundError(
            f"serve needs {_name}: install offroad with its extra, as in pip install '.[speech]'", name=_name
        )

from typing import Any

__version__: str
#: The attributes that say how to read stored values.
MEANING: list[str]

def main(arguments: list[str]) -> int: ...

# Private: the public classes wrap these and carry the types.
Lake: Any
Snapshot: Any
Tensor: Any
Transaction: Any

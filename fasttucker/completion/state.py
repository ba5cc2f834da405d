"""What a saved part turns into: JSON values and arrays, under keys that the file format owns."""

from typing import Any

State = dict[str, Any]

"""`login.json` under the home: the login that `aenv auth` saves."""

from pathlib import Path
from typing import Literal

import webencodings
from pydantic import BaseModel, ValidationError

from aenv_core.errors import Corrupt
from aenv_core.files import write_atomically

NAME = "login.json"


class SavedLogin(BaseModel):
    format_version: Literal[1] = 1
    url: str
    api_key: str
    authorities: str = ""

    def save(self, home: Path) -> None:
        home.mkdir(parents=True, exist_ok=True, mode=0o700)
        write_atomically(home / NAME, self.model_dump_json(indent=2).encode())

    @classmethod
    def load(cls, home: Path) -> "SavedLogin | None":
        try:
            text, _ = webencodings.decode((home / NAME).read_bytes(), "utf-8", errors="strict")
            return cls.model_validate_json(text)
        except FileNotFoundError:
            return None
        except (UnicodeDecodeError, ValidationError):
            raise Corrupt(f"{home / NAME} is damaged, or from a newer aenv: run `aenv auth` again") from None

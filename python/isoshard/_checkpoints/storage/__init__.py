"""Where checkpoints lie: in folders, or in object stores."""

import os

from .bucket import Bucket
from .folder import Folder
from .home import AnyHome
from .locations import Location, Remote, locate


def home_at(path: str | os.PathLike[str] | Location) -> AnyHome:
    location = path if isinstance(path, Remote) else locate(path)
    return Bucket(location) if isinstance(location, Remote) else Folder(location)

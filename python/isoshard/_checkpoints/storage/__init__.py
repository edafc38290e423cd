"""Where checkpoints lie: in folders, or in object stores."""

from .bucket import Bucket
from .folder import Folder
from .home import AnyHome
from .locations import AnyPath, Remote, locate


def home_at(path: AnyPath) -> AnyHome:
    location = locate(path)
    return Bucket(location) if isinstance(location, Remote) else Folder(location)

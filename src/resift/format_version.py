"""The version check of every file format that resift defines."""

from resift.errors import ResiftError


def check_format_version(version: object, latest: int, source: object) -> int:
    """Return `version` if it is an integer from 1 to `latest`. `source` names the file in the error."""
    if type(version) is not int or version < 1:
        raise ResiftError(
            f"{source} has format version {version!r:.60}, expected an integer from 1 to {latest}. "
            "Restore the file, or create it again."
        )
    if version > latest:
        raise ResiftError(
            f"{source} has format version {version}, but this release reads up to version {latest}. "
            "Upgrade resift to read it."
        )
    return version

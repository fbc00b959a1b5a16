"""Normalisation of paths and URLs, and tests of whether two of them name the same location."""

import os
import posixpath
import re
import unicodedata
from pathlib import Path
from urllib.parse import unquote

from dasklrr.errors import InputError

type Location = str | os.PathLike[str]

_SCHEMES = ("s3", "s3a", "gs", "az", "abfs", "abfss", "http", "https")
_URL = re.compile(r"([A-Za-z][\w+.-]+):/+([^/]*)(.*)", re.DOTALL)


def resolve_location(location: Location) -> str:
    """Normalise a user-supplied path or URL.

    Parameters
    ----------
    location : str or path-like
        A local path, a file:// URL, or a URL of S3, GCS, Azure or HTTP.

    Returns
    -------
    str
        An absolute path, or a URL with a normalised scheme and path.

    Raises
    ------
    InputError
        If the scheme is unsupported, or the URL has a control character, credentials or a query.
        The message omits the URL, which may contain a secret.
    """
    text = os.fspath(location)
    if text.startswith("file://"):
        from urllib.request import url2pathname

        text = url2pathname(text.removeprefix("file://").removeprefix("localhost"))
    # On Windows, `Path("s3://bucket/key")` is spelt with backslashes.
    if not (match := _URL.fullmatch(text.replace(os.sep, "/"))):
        return os.path.abspath(os.path.expanduser(text))
    scheme, host, path = match[1].lower(), match[2], match[3]
    if scheme not in _SCHEMES:
        raise InputError(f"{scheme}:// is not supported; use a path or {', '.join(_SCHEMES)}")
    if re.search(r"[\0-\x1f\x7f]", text):
        raise InputError(f"a {scheme}:// URL has a line break or control character; remove it")
    host_suffix = {"http": r"(:\d+)?", "abfs": r"(@[\w.-]+)?"}.get(scheme[:4], "")
    is_valid_host = re.fullmatch(r"[\w.-]+" + host_suffix, host)
    if "?" in path or (":" in host and "@" in path) or not is_valid_host:
        raise InputError(
            f"a {scheme}:// URL must be just a bucket or host and a path, with no password, token "
            "or query; put credentials in the environment (AWS_ACCESS_KEY_ID and the like)"
        )
    path = posixpath.normpath("/" + path.lstrip("/")).rstrip("/")
    return f"{'s3' if scheme == 's3a' else scheme}://{host}{path}"


def is_remote(url: str) -> bool:
    """Return whether the resolved `url` is a URL rather than a local path."""
    return "://" in url


def is_http(url: str) -> bool:
    """Return whether the resolved `url` is on a web server, which cannot list directories."""
    return url.startswith(("http://", "https://"))


def get_suffix(url: str) -> str:
    """Return the last suffix of `url` in lower case, such as ``.csv``."""
    return os.path.splitext(url)[1].lower()


def split_url(url: str) -> tuple[str, str]:
    """Split `url` into the bucket's URL and the key. Only HTTP URLs are percent-decoded."""
    scheme, _, host, *parts = url.split("/")
    key = "/".join(parts)
    return f"{scheme}//{host}", unquote(key) if is_http(url) else key


def get_identity(location: Location) -> tuple[object, ...]:
    """Return a key that is equal for all spellings of `location`, whether or not it exists.

    The nearest existing ancestor is identified by device and inode, which is invariant to links,
    mounts and case. The path below it is compared case-insensitively.
    """
    url = resolve_location(location)
    if is_remote(url):
        root, key = split_url(url)
        scheme, _, host = root.lower().partition("://")
        service = {"abfs": "az", "abfss": "az", "https": "http"}.get(scheme, scheme)
        return service, host.partition("@")[0], key
    path = Path(os.path.realpath(url))
    existing = next(filter(os.path.exists, (path, *path.parents)), None)
    if existing is None or not (stat := existing.stat()).st_ino:  # no such drive, or no inodes
        return (_normalize_case(path),)
    return stat.st_dev, stat.st_ino, _normalize_case(path.relative_to(existing))


def is_within(location: Location, outer: Location) -> bool:
    """Return whether `location` is `outer` or below it, as compared by `get_identity`."""
    url = resolve_location(location)
    if is_remote(url):
        parts = url.split("/")
        ancestors = ["/".join(parts[:end]) for end in range(3, len(parts) + 1)]
    else:
        paths = Path(url), Path(os.path.realpath(url))
        ancestors = [str(ancestor) for path in paths for ancestor in (path, *path.parents)]
    return get_identity(outer) in map(get_identity, ancestors)


def _normalize_case(path: Path) -> str:
    return unicodedata.normalize("NFC", str(path)).casefold()

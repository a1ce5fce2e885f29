"""Reading the XML and JSON parts of a zip file, such as a workbook, within a size limit."""

import io
import zipfile
import zlib

from rath.errors import DataError

MAX_UNPACKED = 50 * 2**20


def unpack(data: bytes, name: str) -> dict[str, bytes]:
    """The archive's XML and JSON files, by their paths.

    Raises:
        DataError: The archive is damaged, or unpacks to more than the limit.
    """
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            parts = archive.infolist()
            wanted = [part for part in parts if part.filename.endswith((".xml", ".rels", ".json"))]
            sizes = [sum(part.file_size for part in wanted), *(part.file_size for part in parts)]
            if max(sizes) > MAX_UNPACKED:
                raise DataError(f"{name} unpacks to over {MAX_UNPACKED >> 20} MiB. Split it.")
            if {part.compress_type for part in parts} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
                raise NotImplementedError("zipfile bounds no other kind of compression")
            # Passing a size bounds the memory even if the archive understates it.
            return {part.filename: archive.open(part).read(part.file_size + 1) for part in wanted}
    except DataError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise DataError(f"{name} is damaged ({error!s:.100}). Save it again.") from error

"""The records of the uncompressed ZIP archive that `torch.save` writes."""

import struct
import zipfile
import zlib
from typing import IO

from lrkit.checkpoints.lazy_tensors import split_range

# The layout of ZIP headers, from the format's specification (APPNOTE.TXT, section 4.3).
_LOCAL_NAME_LENGTH_OFFSET = 26
_CENTRAL_HEADER = struct.Struct("<28xHHH12x")  # the lengths of the name, extra field and comment
_CENTRAL_CRC_OFFSET = 16
_DESCRIPTOR_CRC_OFFSET = 4
_HAS_DESCRIPTOR_FLAG = 0x08

_READ_SIZE_BYTES = 2**20


def map_record_sizes(file: IO[bytes]) -> dict[int, int]:
    """Return the size of each uncompressed record by the position of its data."""
    with zipfile.ZipFile(file) as archive:
        return {
            _find_data_position(file, record): record.file_size
            for record in archive.infolist()
            if record.compress_type == zipfile.ZIP_STORED
        }


def read_record(file: IO[bytes], name: str) -> bytes | None:
    """Return the record `name` of the archive's one top-level directory, or None."""
    with zipfile.ZipFile(file) as archive:
        paths = [path for path in archive.namelist() if path.partition("/")[2] == name]
        return archive.read(paths[0]) if paths else None


def write_missing_checksums(file: IO[bytes]) -> None:
    """Store the CRC-32 of the records whose data was written after their headers."""
    with zipfile.ZipFile(file) as archive:
        records = archive.infolist()
        header_position = archive.start_dir
    for record in records:
        if record.CRC == 0 and record.flag_bits & _HAS_DESCRIPTOR_FLAG:
            data_position = file.seek(_find_data_position(file, record))
            checksum = 0
            for start, stop in split_range(record.file_size, _READ_SIZE_BYTES):
                checksum = zlib.crc32(file.read(stop - start), checksum)
            for position in (
                data_position + record.file_size + _DESCRIPTOR_CRC_OFFSET,
                header_position + _CENTRAL_CRC_OFFSET,
            ):
                file.seek(position)
                file.write(struct.pack("<I", checksum))
        file.seek(header_position)
        field_lengths = _CENTRAL_HEADER.unpack(file.read(_CENTRAL_HEADER.size))
        header_position += _CENTRAL_HEADER.size + sum(field_lengths)


def _find_data_position(file: IO[bytes], record: zipfile.ZipInfo) -> int:
    file.seek(record.header_offset + _LOCAL_NAME_LENGTH_OFFSET)
    field_lengths: tuple[int, int] = struct.unpack("<HH", file.read(4))
    return file.tell() + sum(field_lengths)

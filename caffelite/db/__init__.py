"""LMDB and LevelDB behind one interface like Caffe's: sorted keys and their bytes."""

from caffelite.db.database import BACKENDS, DB, Cursor, Mode, Transaction, get_db, open_db
from caffelite.db.store import Record, show_key

__all__ = ["BACKENDS", "DB", "Cursor", "Mode", "Record", "Transaction", "get_db", "open_db", "show_key"]

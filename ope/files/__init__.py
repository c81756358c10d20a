"""Files in and out: tables as people save them, and writes that finish or leave nothing."""

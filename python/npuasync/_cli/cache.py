"""`npuasync cache`: lists or clears the compile cache."""

import argparse

from npuasync import _core
from npuasync._cli.terminal import print_json, say
from npuasync._options import cache_settings
from npuasync._text import table


def cache(options: argparse.Namespace) -> None:
    settings = cache_settings(options.folder or True)
    folder, entries = _core.cache_entries(settings, options.action == "clear")
    total = sum(size for _, size, _ in entries)
    if options.json:
        listed = [
            {"name": it.name, "bytes": size, "used": used.isoformat()} for it, size, used in entries
        ]
        print_json(
            {
                "folder": folder and str(folder),
                "bytes": total,
                "limit": settings.limit,
                "entries": listed,
            }
        )
    elif folder is None:
        say("the cache is off")
    else:
        rows = [
            (it.name, f"{size:,}", f"{used.astimezone():%Y-%m-%d %H:%M}")
            for it, size, used in entries
        ]
        if rows:
            print(table([("entry", "bytes", "last used"), *rows]))
        say(f"{folder}: {len(rows)} entries, {total / 2**20:,.1f} of {settings.limit >> 20:,} MiB")

"""Incremental backups: a history of a data folder, which grows in rounds.

A *target* is where the backup is kept. It holds *objects*, each named by the hash of its bytes, and
a small file for each *round*, which names the objects that made up the folder at that moment.

A round adds its new objects, and then its own file. Nothing is ever changed, so wherever a round
stops, every earlier one is whole. Old rounds are thinned, and then the objects that only they need.
"""

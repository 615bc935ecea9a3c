"""The mean of the members' updates, with each update hidden and yet screened.

Under agreed `rules`, a `coordinator` takes each `member` through the phases in `records`. All
derive one `plan` of parameters. `screening` and `privacy` hold the two defences, and `local` plays
every party in one process.
"""

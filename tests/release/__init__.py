"""What the user docs of the last release show. Later releases may add to it, but not take from it.

The files in data/ were written from that release. Change a line only with an upgrade step in
CHANGELOG.md. Stored samples, such as data/store, stay for good.
"""

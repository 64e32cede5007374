"""The exchange, which moves rows from the tasks of one stage to those of the next.

A map task gives its rows to a `ShuffleWriter`. A partitioner cuts them into blocks: by hash, by range, or by row id.
The blocks of one flush are a map output, which stays in memory or is spilled to one indexed file. A reduce task then
reads a run of blocks from every map output. So the tasks number map tasks plus reduce tasks, and never their product.
"""

"""A fitted workflow as an ONNX model.

No operator is defined again here. The workflow's own expressions are computed once, on an engine whose arrays hold
no values and only record what is done to them. That record is the model.
"""

"""LiteRT's `Interpreter` as a thread pool uses it. Importing this loads no other engine."""

import threading

from ai_edge_litert.interpreter import Interpreter


def interpreter_per_thread(model, threads=1):
    own = threading.local()

    def call(inputs):
        if not hasattr(own, "interpreter"):
            own.interpreter = Interpreter(str(model), num_threads=threads)
            own.interpreter.allocate_tensors()
            own.inputs = [(d["index"], d["name"]) for d in own.interpreter.get_input_details()]
            own.outputs = [d["index"] for d in own.interpreter.get_output_details()]
        interpreter = own.interpreter
        for index, name in own.inputs:
            interpreter.set_tensor(index, inputs[name])
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in own.outputs]

    return call

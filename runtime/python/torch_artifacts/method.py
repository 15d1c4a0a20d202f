"""Takes a call from its arguments to the back end. This is the hot path of every call.

`Method` takes NumPy arrays and DLPack tensors. tensor_method.py extends it to torch's tensors.
"""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

from torch_artifacts import arrays
from torch_artifacts.arguments import check_inputs, flatten_arguments
from torch_artifacts.backends import Session
from torch_artifacts.errors import InputError
from torch_artifacts.forking import delay_fork
from torch_artifacts.signature import Dim, MethodSignature, TensorSpec


class Method:
    """One method of an artifact, bound to that instance's state."""

    def __init__(
        self,
        signature: MethodSignature,
        dims: Mapping[str, Dim],
        session: Session,
        lock: "threading.Lock | None",
    ) -> None:
        self.signature = signature
        self._dims, self._session, self._lock = dims, session, lock
        is_flat = all(
            each.tree.kind == "tensor" and each.position == position
            for position, each in enumerate(signature.parameters)
        )
        self._flat_argument_count = len(signature.parameters) if is_flat else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves: Sequence[Any] = args
        if kwargs or len(args) != self._flat_argument_count:
            try:
                leaves = flatten_arguments(self.signature, args, kwargs)
            except InputError as error:
                raise self._named(error) from None
        call = self._call_and_update if self.signature.updates else self.call_flat
        outputs, result = call(leaves), self.signature.result
        return outputs[0] if result.kind == "tensor" else result.build(iter(outputs).__next__)

    def _call_and_update(self, inputs: Sequence[Any]) -> list[Any]:
        """Also changes the inputs that the model changes in place."""
        pairs = zip(
            self.signature.updated(self.signature.inputs),
            self.signature.updated(inputs),
            strict=True,
        )
        try:
            if any(sum(x is each for x in inputs) > 1 for each in self.signature.updated(inputs)):
                raise InputError("an input that the model changes in place is passed twice")
            destinations = [self._destination(*pair) for pair in pairs]
        except InputError as error:
            raise self._named(error) from None
        outputs = self.call_flat(inputs)
        for destination, new in zip(destinations, outputs[-len(destinations) :], strict=True):
            destination[...] = new
        return outputs

    def _destination(self, spec: TensorSpec, value: Any) -> Any:
        """Returns a view through which an input can be changed."""
        array = arrays.checked(spec, value)
        if not array.flags.writeable:
            raise InputError(f"input '{spec.name}' is read-only, but the model changes it in place")
        return array.view(arrays.public_dtype(spec.dtype))

    def call_flat(self, inputs: Sequence[Any]) -> list[Any]:
        """Calls the method on flat tensors, ordered as the signature's `inputs` and `outputs`.

        It changes no input. The new value of one that the model changes is among the outputs.
        """
        try:
            checked = check_inputs(self.signature, self._dims, inputs, arrays.checked)
            dtypes = [arrays.public_dtype(spec.dtype) for spec in self.signature.outputs]
        except InputError as error:
            raise self._named(error) from None
        outputs = self._run_on_arrays(list(map(arrays.in_layout, self.signature.inputs, checked)))
        return [x if x.dtype is to else x.view(to) for x, to in zip(outputs, dtypes, strict=True)]

    def _run_on_arrays(self, inputs: list[arrays.Array]) -> list[arrays.Array]:
        return self._run(inputs)

    def _run(self, inputs: list[Any]) -> list[Any]:
        method = self.signature
        name = method.code_for([x.shape for x in inputs]) if method.variants else method.name
        with delay_fork():
            if not self._lock:
                return self._session.run(name, inputs)
            with self._lock:
                return self._session.run(name, inputs)

    def _named(self, error: InputError) -> InputError:
        return InputError(f"{self.signature.name}: {error}")

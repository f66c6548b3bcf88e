"""Runs a Program in NumPy: as it is defined, or in the order of its Timetable."""

import numpy as np

from ms_optim.backends.walk import Part, Renderer, render
from ms_optim.compiler.codecs import weight_slot
from ms_optim.compiler.passes import arrange
from ms_optim.compiler.program import GRADIENT
from ms_optim.compiler.step import trace
from ms_optim.language import host, nodes
from ms_optim.language.nodes import Level
from ms_optim.settings.request import first_of_state, read_request, spec_of
from tests import support

WEIGHT = weight_slot("float32")


class Machine:
    """Holds every slot in float64, under `(member, slot)`. A scalar's member is None."""

    def __init__(self, cls, params=None, tables=None, **settings):
        request = read_request(cls._declaration, params or support.parameters(), settings)
        self.program = trace(spec_of(request, 1, tables or {}))
        self.memory = {
            (None, each.slot): np.full(each.shape, each.first, np.float64).squeeze()[()]
            for each in self.program.scalars
        }
        for index, position in enumerate(request.dense):
            self.memory[index, WEIGHT] = request.parameters[position][1].asnumpy().ravel() * 1.0
            for spec in self.program.kernels[self.program.members[index].kernel].states:
                first = first_of_state(spec.state, request.settings_of_each[position])
                self.memory[index, spec.codec.slots[0]] = np.float64(first)

    @property
    def weights(self):
        return [self.memory[index, WEIGHT] for index in range(len(self.program.members))]

    def __getitem__(self, name):
        return self.memory[self._scalar(name)]

    def __setitem__(self, name, value):
        self.memory[self._scalar(name)] = np.float64(value)

    def _scalar(self, name):
        return next((None, each.slot) for each in self.program.scalars if each.slot.name == name)

    def give(self, gradients):
        self.present = [each is not None for each in gradients]
        for index, each in enumerate(gradients):
            self.memory[index, GRADIENT] = np.array(0 if each is None else each, np.float64).ravel()

    def read(self, found, index):
        """What is neither computed nor summed."""
        if found.op in ("load", "reload"):
            return self.memory[None if found.level is Level.STEP else index, found.attr]
        if found.op == "power_sum":
            return np.sum(self.memory[None, found.attr[0]] ** found.attr[1])
        member = self.program.members[index]
        if found.op == "length":
            return np.prod([member.shape[axis] for axis in found.attr])
        facts = {"present": self.present[index], "size": member.size, "key": member.key}
        return {**facts, "index": index}[found.op]

    def compute(self, found, args):
        if found.op == "element":
            return np.ravel(self.memory[None, found.attr])[int(args[0])]
        return host.apply(found, args)

    def dot(self, index, left, right, when):
        return np.broadcast_to(left * right, self.program.members[index].size).sum() if when else 0

    def along(self, index, axes, terms):
        """A folded value is held as all of its elements."""
        shape = self.program.members[index].shape
        whole = np.broadcast_to(terms, np.prod(shape)).reshape(shape)
        return np.broadcast_to(whole.sum(tuple(axes), keepdims=True), shape).ravel()

    def write(self, index, store, value, when, at=None):
        if store.slot.summed:
            value, when = self.along(index, store.slot.summed, value), True
        if when and at is not None:
            self.memory[None, store.slot][int(at)] = np.squeeze(value)
        elif when:
            self.memory[index, store.slot] = np.array(value, np.float64)[()]

    def by_definition(self, gradients):
        """Every read sees the memory as it was before the step."""
        self.give(gradients)
        program, known = self.program, {}
        kernels = [program.kernels[member.kernel] for member in program.members]

        def value(root, index):
            def of(found, args):
                if found.op == "setting":
                    return value(program.settings[program.members[index].row][found.attr], index)
                if found.op == "total":
                    terms = ((i, each.terms.get(found)) for i, each in enumerate(kernels))
                    return sum(value(term, i) for i, term in terms if term is not None)
                if found.op == "dot":
                    return self.dot(index, *args[:3])
                if found.op == "axis_sum":
                    return self.along(index, found.attr.summed, args[0])
                is_leaf = not args and found.op != "const"
                return self.read(found, index) if is_leaf else self.compute(found, args)

            return nodes.fold(root, known.setdefault(index, {}), of)

        stores = [(i, each) for i, kernel in enumerate(kernels) for each in kernel.stores]
        stores += [(None, each) for each in program.stores]
        for write in [(i, s, *(value(part, i) for part in s.parts)) for i, s in stores]:
            self.write(*write)

    def by_timetable(self, gradients):
        """Each store takes effect at its time, as in a kernel."""
        self.give(gradients)
        render(arrange(self.program), _InOrder(self))


class _Part(Part):
    def __init__(self, machine, shared, index=None, step=None):
        super().__init__(step)
        self.machine, self.shared, self.index = machine, shared, index

    def begin(self, time, work):
        self.values = {k: v for k, v in self.values.items() if k.level < Level.ELEMENT}

    def constant(self, number):
        return number

    def load(self, found):
        if found.op == "setting":
            row = self.machine.program.members[self.index].row
            given = self.machine.program.settings[row][found.attr]
            return given.attr if given.level is Level.CONSTANT else self.shared[row, found.attr]
        if found.op in ("dot", "total"):
            return self.shared.get((self.index, found), 0)
        return self.machine.read(found, self.index)

    def apply(self, found):
        return self.machine.compute(found, list(map(self.value, found.args)))

    def reduce(self, total):
        parts = map(self.value, (total.left, total.right, total.when))
        self.shared[self.index, total.result] = self.machine.dot(self.index, *parts)

    def publish(self, row, name, value):
        self.shared[row, name] = self.value(value)

    def contribute(self, total, term):
        self.shared[None, total] = self.shared.get((None, total), 0) + self.value(term)

    def store(self, store):
        self.machine.write(self.index, store, *map(self.value, store.parts))


class _InOrder(Renderer):
    def __init__(self, machine):
        shared, members = {}, machine.program.members
        self.step = _Part(machine, shared)
        self.own = [(m.kernel, _Part(machine, shared, i, self.step)) for i, m in enumerate(members)]

    def parts(self, tick):
        return self.own

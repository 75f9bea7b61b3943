"""A small structured language for the native runtime: Python functions in, the text of an LLVM module out.

Every value is a signed 64-bit word, be it a number or an address, and a record is a row of words. The calling
conventions of x86-64 and AArch64 pass words, pointers and C's `int` alike, so procedures can call C directly.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from jitgrad.ir.target import Target
from jitgrad.llvm.text import Code

WORD_BYTES = 8

Definition: TypeAlias = Callable[..., None]
"""`def name(code, *parameters)`: it writes the body of the procedure `name` into `code`, a `Procedure`."""


def _operator(instruction: str) -> Callable[[Word, Word | int], Word]:
    def apply(left: Word, right: Word | int) -> Word:
        return left.code.word(f"{instruction} i64 {left}, {right}")

    return apply


def _comparison(predicate: str) -> Callable[[Word, Word | int], Condition]:
    def compare(left: Word, right: Word | int) -> Condition:
        return Condition(left.code, left.code.value(f"icmp {predicate} i64 {left}, {right}"))

    return compare


class Condition:
    def __init__(self, code: Procedure, name: str) -> None:
        self.code = code
        self.name = name

    def __and__(self, other: Condition) -> Condition:
        return Condition(self.code, self.code.value(f"and i1 {self.name}, {other.name}"))

    def __or__(self, other: Condition) -> Condition:
        return Condition(self.code, self.code.value(f"or i1 {self.name}, {other.name}"))

    def __invert__(self) -> Condition:
        return Condition(self.code, self.code.value(f"xor i1 {self.name}, true"))

    def choose(self, if_true: Word | int, if_false: Word | int) -> Word:
        return self.code.word(f"select i1 {self.name}, i64 {if_true}, i64 {if_false}")


class Word:
    """A value. As an address, `word[index]` is the word that lies `index` words further on."""

    def __init__(self, code: Procedure, name: str) -> None:
        self.code = code
        self._name = name

    def __str__(self) -> str:
        return self._name

    __add__ = _operator("add")
    __sub__ = _operator("sub")
    __mul__ = _operator("mul")
    __floordiv__ = _operator("udiv")  # of words that are not negative
    __and__ = _operator("and")
    __eq__ = _comparison("eq")  # type: ignore[assignment]
    __ne__ = _comparison("ne")  # type: ignore[assignment]
    __lt__ = _comparison("slt")
    __le__ = _comparison("sle")
    __gt__ = _comparison("sgt")
    __ge__ = _comparison("sge")

    def at_most(self, limit: Word | int) -> Word:
        return (self < limit).choose(self, limit)

    def as_c_int(self) -> Word:
        """The result of a C function that returns `int`, which leaves the upper half of the word undefined."""
        return self.code.word(f"sext i32 {self.code.value(f'trunc i64 {self} to i32')} to i64")

    def __getitem__(self, index: Word | int) -> Word:
        return self.code.word(f"load i64, ptr {self._pointer(index)}, align 8")

    def __setitem__(self, index: Word | int, value: Word | int) -> None:
        self.code.effect(f"store i64 {value}, ptr {self._pointer(index)}, align 8")

    def byte(self) -> Word:
        return self.code.word(f"zext i8 {self.code.value(f'load i8, ptr {self._pointer(0)}, align 1')} to i64")

    def acquire(self, index: int) -> Word:
        """An atomic load, after which all that was written before the word's `release` can be seen."""
        return self.code.word(f"load atomic i64, ptr {self._pointer(index)} acquire, align 8")

    def release(self, index: int, value: Word | int) -> None:
        self.code.effect(f"store atomic i64 {value}, ptr {self._pointer(index)} release, align 8")

    def exchange(self, index: int, value: Word | int) -> Word:
        """Store atomically, and give the old word. This and the next two both acquire and release."""
        return self.code.word(f"atomicrmw xchg ptr {self._pointer(index)}, i64 {value} acq_rel, align 8")

    def subtract(self, index: int, amount: Word) -> None:
        self.code.value(f"atomicrmw sub ptr {self._pointer(index)}, i64 {amount} acq_rel, align 8")

    def replace(self, index: int, old: Word, new: Word) -> Condition:
        """Store `new` only over `old`, and say whether that was done."""
        outcome = self.code.value(f"cmpxchg ptr {self._pointer(index)}, i64 {old}, i64 {new} acq_rel acquire, align 8")
        return Condition(self.code, self.code.value(f"extractvalue {{i64, i1}} {outcome}, 1"))

    def _pointer(self, index: Word | int) -> str:
        return self.code.value(f"getelementptr i64, ptr {self.code.value(f'inttoptr i64 {self} to ptr')}, i64 {index}")


class Variable(Word):
    """A word that can change. Each use reads it afresh."""

    def __str__(self) -> str:
        return self.code.value(f"load i64, ptr {self._name}, align 8")

    def set(self, value: Word | int) -> None:
        self.code.effect(f"store i64 {value}, ptr {self._name}, align 8")


class Procedure(Code):
    """The body of one procedure as it is written. It gives 0 unless it says otherwise."""

    def __init__(self, target: Target, declarations: dict[str, str]) -> None:
        super().__init__(itertools.count())
        self._target = target
        self._declarations = declarations
        self._loop_exits: list[str] = []

    def word(self, instruction: str) -> Word:
        return Word(self, self.value(instruction))

    def variable(self, initial: Word | int) -> Variable:
        variable = Variable(self, self._allocate("i64, align 8"))
        variable.set(initial)
        return variable

    def stack(self, size: int, alignment: int = WORD_BYTES) -> Word:
        """The address of `size` bytes that last until the procedure ends."""
        return self.word(f"ptrtoint ptr {self._allocate(f'[{size} x i8], align {alignment}')} to i64")

    def address_of(self, symbol: Definition | str) -> Word:
        """Where a procedure of this module lies, or a variable of the process."""
        return self.word(f"ptrtoint ptr {self._symbol(symbol, '@{} = external global i8')} to i64")

    def call(self, callee: Definition | str | Word, *arguments: Word | int) -> Word:
        """Call a procedure of this module, a C function of the process by name, or an address."""
        if isinstance(callee, Word):
            pointer = self.value(f"inttoptr i64 {callee} to ptr")
        else:
            pointer = self._symbol(callee, "declare i64 @{}()")
        return self.word(f"call i64 {pointer}({', '.join(f'i64 {argument}' for argument in arguments)})")

    def give(self, result: Word | int = 0) -> None:
        self.effect(f"ret i64 {result}")
        self._begin(self._label())

    @contextmanager
    def when(self, condition: Condition) -> Iterator[None]:
        inside, after = self._label(), self._label()
        self.effect(f"br i1 {condition.name}, label %{inside}, label %{after}")
        self._begin(inside)
        yield
        self.effect(f"br label %{after}")
        self._begin(after)

    @contextmanager
    def loop(self) -> Iterator[None]:
        top, after = self._label(), self._label()
        self.effect(f"br label %{top}")
        self._begin(top)
        self._loop_exits.append(after)
        yield
        self._loop_exits.pop()
        self.effect(f"br label %{top}")
        self._begin(after)

    def leave_if(self, condition: Condition) -> None:
        """Leave the innermost loop."""
        onward = self._label()
        self.effect(f"br i1 {condition.name}, label %{self._loop_exits[-1]}, label %{onward}")
        self._begin(onward)

    @contextmanager
    def count(self, stop: Word | int) -> Iterator[Word]:
        """A loop over 0 to `stop` - 1."""
        counter = self.variable(0)
        with self.loop():
            index = Word(self, str(counter))
            self.leave_if(index >= stop)
            yield index
            counter.set(index + 1)

    def fence(self) -> None:
        """No load after this is done before the stores ahead of it can be seen by all."""
        self.effect("fence seq_cst")

    def pause(self) -> None:
        """Idle for some tens of cycles in a spinning loop. Most AArch64 cores ignore `yield`, but not a barrier."""
        is_x86 = self._target.triple.startswith("x86")
        self.effect("call void @llvm.x86.sse2.pause()" if is_x86 else "call void @llvm.aarch64.isb(i32 15)")

    def _symbol(self, symbol: Definition | str, declaration: str) -> str:
        if not isinstance(symbol, str):
            return f"@{symbol.__name__}"
        self._declarations[symbol] = declaration.format(symbol)
        return f"@{symbol}"

    def _allocate(self, layout: str) -> str:
        # Only an allocation in the first block has a fixed place in the frame.
        name = f"%slot{next(self.numbers)}"
        self.lines.insert(0, f"  {name} = alloca {layout}")
        return name

    def _label(self) -> str:
        return f"block{next(self.numbers)}"

    def _begin(self, label: str) -> None:
        self.lines.append(f"{label}:")


def procedures_text(definitions: Sequence[Definition], target: Target) -> str:
    """The procedures, and declarations of what they use from the process, as the loader takes them."""
    declarations: dict[str, str] = {}
    lines = []
    for definition in definitions:
        code = Procedure(target, declarations)
        parameters = [f"%{name}" for name in definition.__code__.co_varnames[1 : definition.__code__.co_argcount]]
        definition(code, *(Word(code, parameter) for parameter in parameters))
        signature = ", ".join(f"i64 {parameter}" for parameter in parameters)
        lines += [f"define i64 @{definition.__name__}({signature}) nounwind {{", *code.lines, "  ret i64 0", "}"]
    return "\n".join([*declarations.values(), *lines])

"""Modules that hold other modules as attributes: by name, or in order as "0", "1" and so on."""

from __future__ import annotations

from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self, overload

from jitgrad.nn.module import Module


class _Ordered(Module):
    """What `Sequential` and `ModuleList` share: a list's interface over the children."""

    def __len__(self) -> int:
        return len(self._submodules())

    def __iter__(self) -> Iterator[Module]:
        return iter(self._submodules().values())

    @overload
    def __getitem__(self, index: int) -> Module: ...
    @overload
    def __getitem__(self, index: slice) -> _Ordered: ...
    def __getitem__(self, index: int | slice) -> Module:
        if isinstance(index, slice):
            return self._part(dict(list(self._submodules().items())[index]))
        return self._submodules()[self._name_at(index)]

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(self._name_at(index), module)

    def append(self, module: Module) -> Self:
        """Add a module at the end, under the next free number."""
        return self.extend([module])

    def extend(self, modules: Iterable[Module]) -> Self:
        """Add modules at the end, under the next free numbers."""
        number = len(self)
        for module in modules:
            while hasattr(self, str(number)):  # a slice of a Sequential keeps its names, so they need not start at 0
                number += 1
            self.add_module(str(number), module)
        return self

    def _part(self, modules: dict[str, Module]) -> _Ordered:
        return ModuleList(modules.values())

    def _name_at(self, index: int) -> str:
        names = list(self._submodules())
        if not -len(names) <= index < len(names):
            raise IndexError(f"{type(self).__name__}: index {index} is out of range for {len(names)} modules")
        return names[index]


class ModuleList(_Ordered):
    """A list whose modules count as children. Those in a plain Python list do not."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(modules or ())


class Sequential(_Ordered):
    """Passes a value through modules in turn. Takes the modules, or one mapping from their names to them."""

    def __init__(self, *modules: Any) -> None:
        super().__init__()
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, module)
        elif len(modules) == 1 and isinstance(modules[0], list | tuple):
            raise TypeError("Sequential: expected a Module for each argument, not a list: write Sequential(*layers)")
        else:
            self.extend(modules)

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input

    def _part(self, modules: dict[str, Module]) -> _Ordered:
        return Sequential(modules)


class ModuleDict(Module):
    """A dict whose modules count as children."""

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        super().__init__()
        self.update(modules or ())

    def __len__(self) -> int:
        return len(self._submodules())

    def __iter__(self) -> Iterator[str]:
        return iter(self._submodules())

    def __getitem__(self, key: str) -> Module:
        return self._submodules()[key]

    def __setitem__(self, key: str, module: Module) -> None:
        self.add_module(key, module)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def keys(self) -> KeysView[str]:
        """The names, in the order in which they were added."""
        return self._submodules().keys()

    def values(self) -> ValuesView[Module]:
        """The modules, in the order in which they were added."""
        return self._submodules().values()

    def items(self) -> ItemsView[str, Module]:
        """Each name with its module."""
        return self._submodules().items()

    def pop(self, key: str) -> Module:
        """Remove the module of this name, and give it."""
        module = self[key]
        delattr(self, key)
        return module

    def update(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]]) -> None:
        """Add or replace modules, from a mapping or from pairs of a name and a module."""
        for key, module in dict(modules).items():
            self[key] = module

"""Turns a file's labels into class numbers, which count the network's outputs from 0."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from crosscheck.data.reading import Stored, listed
from crosscheck.data.tables import number_of


def class_numbers(
    stored: Stored, indices: NDArray, outputs: int, own: Sequence[int | str], given: Sequence[str]
) -> NDArray[np.int64]:
    """Those of the examples `indices`.

    The classes' labels, in order, may be the network's `own`, or `given` with --classes.
    """
    assert stored.y is not None
    y, classes = np.atleast_1d(stored.y), max(outputs, 2)
    rows = y.reshape(len(y), -1)[indices]
    if given:
        _require_fit(given, own, classes, is_one_hot=rows.shape[1] > 1)
    names = given or own
    if names and rows.shape[1] == 1:
        return _positions(rows[:, 0].tolist(), stored, indices, names)
    require_numbers(stored)
    if rows.shape[1] == 1:
        # The whole file decides, so that --select cannot change what a label means.
        are_signs = classes == 2 and np.isin(y, (-1, 1)).all()
        labels = rows[:, 0] > 0 if are_signs else rows[:, 0]
    elif rows.shape[1] == classes:
        bad = ((rows == 1).sum(1) != 1) | ((rows == 0).sum(1) != classes - 1)
        if bad.any():
            raise ValueError(
                f"the label of example {indices[bad][0]} is not one-hot; save y as class numbers"
            )
        labels = rows.argmax(1)
        if names:  # The columns of one-hot labels are in sorted order.
            return _positions([sorted(names)[label] for label in labels], stored, indices, names)
    else:
        raise ValueError(
            f"each label has shape {y.shape[1:]} but the network has {classes} classes; "
            "save y as one class number for each example"
        )
    bad = ~np.isin(labels, np.arange(classes))
    if bad.any():
        raise ValueError(
            f"{stored.place(indices[bad][0])} has the label {labels[bad][0]:g} but the network has "
            f"{classes} classes; use whole numbers from 0 to {classes - 1}, or list the labels "
            "in order with --classes"
        )
    return labels.astype(np.int64)


def require_numbers(stored: Stored) -> None:
    """Names have no order of their own, and a guess at it would check the wrong margins."""
    if stored.y is None or stored.y.dtype.kind != "U":
        return
    labels = stored.y.ravel().tolist()
    cause = f"'y' has dtype {stored.y.dtype}"
    if stored.lines:
        first = next(i for i, label in enumerate(labels) if number_of(label) is None)
        cause = f"{stored.place(first)} has the label {labels[first]!r}, which is not a number"
    raise ValueError(
        f"{cause}; give --classes with the labels in the order of the network's outputs, and "
        f"commas between them. The file has {listed(sorted(set(labels)))}"
    )


def _require_fit(
    given: Sequence[str], own: Sequence[int | str], classes: int, is_one_hot: bool
) -> None:
    if is_one_hot:
        raise ValueError("has one-hot labels, which need no names; leave out --classes")
    if len(given) != classes:
        raise ValueError(
            f"--classes has {len(given)} name(s) but the network has {classes} classes; "
            "give one for each, with commas between them"
        )
    ours, theirs = [*map(_meaning, given)], [*map(_meaning, own)]
    if set(ours) == set(theirs) and ours != theirs:
        raise ValueError(f"the network orders its classes as {listed(own)}; leave out --classes")


def _positions(
    labels: list, stored: Stored, indices: NDArray, names: Sequence[int | str]
) -> NDArray[np.int64]:
    positions = {_meaning(name): position for position, name in enumerate(names)}
    if len(positions) < len(names):
        raise ValueError(f"the classes {listed(names)} repeat a label; list each one once")
    for example, label in zip(indices, labels, strict=True):
        if _meaning(label) not in positions:
            raise ValueError(
                f"{stored.place(example)} has the label {label!r}; use the network's own labels, "
                f"which are {listed(names)}"
            )
    return np.array([positions[_meaning(label)] for label in labels], np.int64)


def _meaning(label: float | str) -> float | str:
    """So that 1, 1.0 and '1' are one label."""
    number = number_of(label) if isinstance(label, str) else None
    return label if number is None else number

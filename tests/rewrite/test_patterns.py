import functools

import pytest

from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.payloads import Param
from jitgrad.rewrite import PatternMatcher, UPat

a, b, c = (UOp(Ops.PARAM, dtypes.int32, (), Param(number, ())) for number in range(3))
x, y = UPat.var("x"), UPat.var("y")


def test_empty_pattern_matches_anything_and_captures_nothing():
    assert UPat().match(a + b)
    assert UPat().match(a) == {}


def test_op_and_dtype_take_one_value_or_several():
    assert UPat(Ops.ADD).match(a + b)
    assert UPat((Ops.ADD, Ops.MUL), (dtypes.int32, dtypes.int64)).match(a * b)
    assert UPat((Ops.ADD, Ops.MUL)).match(a - b) is None
    assert UPat(dtype=dtypes.float32).match(a) is None


def test_arg_compares_by_equality():
    zero = UPat.cvar("c", arg=0)
    assert all(zero.match(UOp.const(*pair)) for pair in [(dtypes.float32, -0.0), (dtypes.bool, False)])
    assert zero.match(UOp.const(dtypes.int32, 1)) is None
    assert UPat.cvar("c", dtypes.int8).match(UOp.const(dtypes.int32, 1)) is None
    assert UPat.cvar("c").match(a) is None


def test_a_name_used_twice_demands_one_node():
    assert (x - x).match(a - a) == {"x": a}
    assert (x - x).match(a - b) is None
    assert ((x * y) + x).match(b + a * b) == {"x": b, "y": a}


def test_tuple_matches_in_order_and_list_in_any():
    assert UPat(Ops.ADD, src=(UPat.cvar("c"), x)).match(a + 1) is None
    assert UPat(Ops.ADD, src=[UPat.cvar("c"), x]).match(a + 1)["x"] is a
    assert UPat(Ops.FMA, src=[UPat.cvar("c"), x, x]).match(a.fma(2, a))
    assert UPat(Ops.ADD, src=(x,)).match(a + b) is None
    assert UPat(src=()).match(a)


def test_operators_commute_where_the_operation_does():
    assert (x + 0).match(0 + a) == {"x": a}
    assert (x - 0).match(0 - a) is None
    assert (x > y).match(b < a) == {"x": a, "y": b}
    assert (-x).named("y").match(-a) == {"x": a, "y": -a}


@pytest.mark.parametrize(
    "fields", [{"op": "ADD"}, {"dtype": float}, {"src": x}, {"src": (a,)}, {"name": "ctx"}, {"name": "if"}, {"name": 3}]
)
def test_bad_fields_are_refused(fields):
    with pytest.raises((TypeError, ValueError), match="UPat"):
        UPat(**fields)


def test_none_tries_the_next_order_and_then_the_next_rule():
    seen = []
    matcher = PatternMatcher([(x + y, lambda x, y: seen.append((x, y))), (UPat(), lambda: 0), (UPat(), lambda: 1)])
    assert matcher.rewrite(a + b) == 0
    assert seen == [(a, b), (b, a)]
    assert PatternMatcher([]).rewrite(a) is None


def test_context_goes_to_callbacks_that_ask_for_it():
    matcher = PatternMatcher([(-x, lambda ctx, x: (ctx, x)), (~x, lambda x: x), (x - y, lambda ctx, **found: found)])
    assert matcher.rewrite(-a, ctx="given") == ("given", a)
    assert matcher.rewrite(~a, "given") is a
    assert matcher.rewrite(a - b) == {"x": a, "y": b}


def test_matchers_add_in_order():
    first, second = PatternMatcher([(-x, lambda x: "first")]), PatternMatcher([(UPat(), lambda: "second")])
    assert [(first + second).rewrite(-a), (first + second).rewrite(a)] == ["first", "second"]
    assert (second + first).rewrite(-a) == "second"


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (lambda x, y, z: None, "takes 'z'"),
        (lambda x: None, "captures 'y'"),
        (lambda x, y, ctx: None, "first parameter"),
        (lambda x, /, y: None, "by name"),
    ],
)
def test_callbacks_are_checked_when_the_rule_is_built(callback, message):
    with pytest.raises(TypeError, match=f"rule sum: .*{message}"):
        PatternMatcher([(x + y, callback, "sum")])


def test_a_callback_may_have_defaults_and_leave_out_a_tying_name():
    assert PatternMatcher([(x - x, lambda answer=7: answer)]).rewrite(c - c) == 7


def test_rules_have_names():
    def keep(x, spare=None):
        return x

    rules = PatternMatcher([(x, keep), (x, functools.partial(keep, spare=1)), (x, keep, "own"), (x, lambda x: x)]).rules
    assert [rule.name for rule in rules[:3]] == ["keep", "keep", "own"]
    assert "test_patterns.py" in rules[3].name

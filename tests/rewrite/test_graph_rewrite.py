import gc

import pytest

from jitgrad.errors import CompilerError
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.payloads import Param
from jitgrad.ir.uop import Origin
from jitgrad.rewrite import Observer, Pass, PassManager, PatternMatcher, UPat, graph_rewrite, observing

a, b = (UOp(Ops.PARAM, dtypes.int64, (), Param(number, ())) for number in range(2))
x, y = UPat.var("x"), UPat.var("y")
record = PatternMatcher([(x, lambda ctx, x: ctx.append(x))])
algebra = PatternMatcher(
    [(x + 0, lambda x: x), (UPat.cvar("p") * UPat.cvar("q"), lambda p, q: UOp.const(p.dtype, p.arg * q.arg))]
)
both_orders = pytest.mark.parametrize("bottom_up", [False, True])


@both_orders
def test_reaches_a_fixed_point(bottom_up):
    zero = UOp.const(dtypes.int64, 0) * 5
    assert graph_rewrite((a + zero) - (zero + b), algebra, bottom_up=bottom_up) is a - b


@both_orders
def test_new_nodes_under_a_replacement_are_rewritten(bottom_up):
    matcher = algebra + PatternMatcher([(-x, lambda x: 0 - (x + 0))])
    assert graph_rewrite(-a, matcher, bottom_up=bottom_up) is 0 - a


def test_order_of_visits():
    root, seen = (a - b) * ~a, []
    graph_rewrite(root, record, seen)
    assert seen == [a, b, a - b, ~a, root]
    graph_rewrite(root, record, seen := [], bottom_up=True)
    assert seen == [root, a - b, a, b, ~a]


def test_bottom_up_sees_original_sources():
    matcher = algebra + PatternMatcher([(-(x + 0), lambda x: b)])
    assert graph_rewrite(-(a + 0), matcher) is -a
    assert graph_rewrite(-(a + 0), matcher, bottom_up=True) is b


@both_orders
def test_a_shared_node_is_visited_once(bottom_up):
    root, seen = a + 0, []
    for _ in range(200):
        root = root * root
    graph_rewrite(root, record + algebra, seen, bottom_up)
    assert len(seen) == len(set(seen))


def test_a_chain_of_100_000_nodes():
    root = expected = a
    for _ in range(50_000):
        root, expected = ~(root + 0), ~expected
    assert graph_rewrite(root, algebra) is expected


def test_a_rule_may_sink_through_a_graph_deeper_than_the_spare_depth():
    root, expected = a, -a
    for _ in range(60_000):
        root, expected = root * b, expected * b
    assert graph_rewrite(-root, PatternMatcher([(-UPat(Ops.MUL, src=(x, y)), lambda x, y: -x * y)])) is expected


@both_orders
def test_cycles_name_their_rules(bottom_up):
    rules = [(~x, lambda x: -x + 0, "innocent"), (-x, lambda x: abs(x), "there"), (abs(x), lambda x: -x, "back")]
    with pytest.raises(CompilerError, match=r"cycle.*: there, back$"):
        graph_rewrite(~a, PatternMatcher(rules), bottom_up=bottom_up)
    with pytest.raises(CompilerError, match=r"cycle.*: wrap$"):
        graph_rewrite(-a, PatternMatcher([(-x, lambda x: ~-x, "wrap")]), bottom_up=bottom_up)


def test_endless_growth_names_its_rules():
    rules = [(~x, lambda x: -x, "innocent"), (-x, lambda x: -abs(x), "grow")]
    with pytest.raises(CompilerError, match=r"fixed point: grow$"):
        graph_rewrite(~a, PatternMatcher(rules))


def test_a_rule_may_return_its_node_but_nothing_other_than_a_node():
    assert graph_rewrite(-a, PatternMatcher([(x, lambda x: x)])) is -a
    with pytest.raises(TypeError, match="rule number returned 3"):
        graph_rewrite(a, PatternMatcher([(x, lambda x: 3, "number")]))


@both_orders
def test_replacements_inherit_the_source_line(bottom_up):
    leaf = UOp(Ops.PARAM, dtypes.int64, (), Param(100 + bottom_up, ()))
    inner = -leaf
    root = ~inner
    inner.origin, root.origin = Origin("model.py", 1), Origin("model.py", 2)
    result = graph_rewrite(root, PatternMatcher([(-x, lambda x: x * x - x)]), bottom_up=bottom_up)
    assert [node.origin and node.origin.line for node in result.toposort()] == [None, 1, 1, 2]


def test_passes_run_in_order_and_are_observed():
    passes = [Pass("algebra", "graph", algebra), Pass("count", "number", lambda ir, scale: len(ir.toposort()) * scale)]
    seen = []
    assert PassManager(passes, {}).run(-(a + 0), 10, True, lambda step, ir, seconds: seen.append((step.name, ir))) == 20
    assert seen == [("algebra", -a), ("count", 20)]


def test_a_failed_verification_names_the_pass():
    def no_negation(ir):
        if ir.op is Ops.NEG:
            raise CompilerError("a negation")

    passes = [Pass("algebra", "graph", algebra), Pass("negate", "graph", lambda ir, context: -ir)]
    manager = PassManager(passes, {"graph": no_negation})
    assert manager.run(a, None) is -a
    with pytest.raises(CompilerError, match="after pass negate: a negation"):
        manager.run(a, None, verify=True)


def test_an_observer_hears_of_passes_and_rules_in_its_block():
    heard = []

    class Listener(Observer):
        def pass_started(self, name, level, before):
            heard.append((name, before))

        def rule_fired(self, name, before, after):
            heard.append((before, after))

        def pass_finished(self, run):
            heard.append((run.name, run.before, run.after))

    manager = PassManager([Pass("algebra", "graph", algebra)])
    with observing(Listener()):
        manager.run(-(a + 0))
    manager.run(-(a + 0))
    assert heard == [("algebra", -(a + 0)), (a + 0, a), ("algebra", -(a + 0), -a)]


def test_the_garbage_collector_is_left_as_it_was():
    with pytest.raises(ZeroDivisionError):
        graph_rewrite(-a, PatternMatcher([(-x, lambda x: 1 / 0)]))
    assert gc.isenabled()
    gc.disable()
    try:
        graph_rewrite(-a, algebra)
        assert not gc.isenabled()
    finally:
        gc.enable()

import pytest
from hypothesis import given
from hypothesis import strategies as st

from search_spaces import find_architecture, find_space
from search_spaces.genome import CHOICES, canonical, decode, loose_ends

validate = find_space("darts").validate
genomes = st.tuples(*(st.integers(0, choices - 1) for choices in CHOICES))
DARTS = find_architecture("DARTS").genes


def expressions(genes):
    """What each cell computes, whatever the order of its nodes and edges."""
    cells = []
    for nodes in decode(genes):
        states = ["older", "newer"]
        for node in nodes:
            states.append(str(sorted(f"{op}({states[source]})" for source, op in node)))
        cells.append((sorted(states), sorted(states[end] for end in loose_ends(nodes))))
    return cells


@given(genomes)
def test_the_canonical_form_is_valid_stable_and_computes_the_same(genes):
    form = canonical(genes)
    assert validate(form) == canonical(form) == form
    assert expressions(form) == expressions(genes)


@given(genomes, st.integers(0, 7))
def test_the_order_of_a_nodes_edges_does_not_matter(genes, node):
    at = 4 * node
    swapped = genes[:at] + genes[at + 2 : at + 4] + genes[at : at + 2] + genes[at + 4 :]
    assert canonical(swapped) == canonical(genes)


def test_the_order_of_independent_nodes_does_not_matter():
    one = (3, 0, 4, 1, 5, 0, 6, 1, 0, 2, 1, 0, 7, 3, 2, 4)
    other = (5, 0, 6, 1, 3, 0, 4, 1, 0, 3, 1, 0, 7, 2, 2, 4)
    assert canonical(one * 2) == canonical(other * 2)
    assert canonical(one * 2) != canonical((*one, *other[:-1], 0))


@pytest.mark.parametrize(
    ("genes", "cause"),
    [
        (DARTS[:31], "32 genes, not 31"),
        ((1.5, *DARTS[1:]), "not an integer"),
        ((True, *DARTS[1:]), "not an integer"),
        ((8, *DARTS[1:]), "gene 1 is 8, out of range"),
        ((-1, *DARTS[1:]), "out of range"),
        ((0, 2, *DARTS[2:]), "gene 2 is 2, out of range"),
    ],
)
def test_bad_genes_are_named(genes, cause):
    with pytest.raises(ValueError, match=cause):
        validate(genes)


def test_names_and_genes_are_read_as_people_type_them():
    assert find_architecture("resnet18") == find_architecture("ResNet-18")
    assert str(find_architecture("advrush")) == "AdvRush"
    pasted = find_architecture(str(list(DARTS)))
    assert (pasted.genes, pasted.concatenate) == (canonical(DARTS), "loose-ends")
    assert find_architecture(str(pasted)) == pasted

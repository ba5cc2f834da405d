"""Have one of the Tucker designs serve whatever sizes come, to test or to time it."""

DESIGN_FOR = "fasttucker.kernels.gpu.tucker.design_for"


def forced(name):
    """A stand-in for `tucker.design_for`."""
    from fasttucker.kernels.gpu.designs import dense, grouped, scalar, unrolled

    def design_for(sizes, ranks, count, precision, may_group, comes_sorted):
        if name == "scalar":
            return scalar.design(ranks)
        if name == "grouped":
            longest = sorted(range(len(sizes)), key=sizes.__getitem__)[-2:]
            return grouped.design(ranks, tuple(sorted(longest)), precision)
        return {"unrolled": unrolled, "dense": dense}[name].design(ranks, precision)

    return design_for

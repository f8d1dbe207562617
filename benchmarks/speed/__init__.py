"""Each feature through each interface, from process start to report, beside the stock assembly."""

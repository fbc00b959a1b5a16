"""The sections, charts and markup of the HTML report."""

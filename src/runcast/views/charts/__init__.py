"""Charts, as the plain dicts that plotly.js draws. Only a page loads these modules."""

"""The inputs on which an inexact model is made and judged."""

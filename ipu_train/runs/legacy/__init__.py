"""All that knows an older stored format. It turns what a run stored into today's as it is opened.

- Format 1 has no record of a run's images, and held images out by their names and the seed.
- Formats 1 and 2 store `null` for an option that was left to the defaults, and decoded otherwise.
- Format 3 has no groups in its record, nor the images that decided when to stop.
"""

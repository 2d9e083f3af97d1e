"""Between what the user typed and a Candidate, in both directions.

A `Job` is the user's command and files as they were read. To read or write knobs it makes an `OpenJob`: an editable
copy of them, with the launcher, the framework and the engines that each know their own settings in it.
"""

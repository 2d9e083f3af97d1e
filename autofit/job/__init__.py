"""Between what the user typed and a Candidate, in both directions.

`job.Job` is the user's command and files as they were read. To read or write knobs it makes an `opened.OpenJob`, an
editable copy in the hands of its launcher, framework and engines. `unlaunched` reads what it can without a launch.
"""

"""The nouns that every other package shares, and the rules that hold between them.

A `Candidate` is one value for every knob. A `Request` asks for one launch, and a `Trial` is what came of it: the
`Facts` that it saw and an `Outcome` for each candidate. A `Problem` is a job as the search sees it, and a `Result` is
the answer. Nothing here knows how a launcher or framework spells anything, and only `probe.facts` is imported.
"""

"""Finds the steps at which a suspect model departs from a golden one. docs/how-it-works.md has the method.

Only signal is matched: activations and gradients. Two right models build their masks and tables in different ways.
- search.py looks for a suspect tensor with the values of each golden step. A sample picks among the layouts.
- ../noise/judge.py passes a match within a few roundoffs, and else simulates the rounding that is left.
- lockstep.py puts the suspect's tensor in the place of the golden's, so no error is blamed twice.
- resync.py tries suspect tensors in the golden after a fault, until later tensors match again.
- narrowing.py replaces the golden's earlier values one by one, to find where the fault lies.
- blame.py names one step, and merging.py makes the repeats of one fault one culprit.
- dilution.py looks inside steps that passed, for a fault that a large skip connection covered.
- branches.py traces the golden again if the suspect's values send it down another branch.
- shared_values.py blames the maker of a mask that is wrong for all its readers, and else the reader.

Each search is bounded, so time grows in proportion to the number of nodes.
"""

"""Short English sentences on many subjects, one to a line."""

TUNING = """The ferry leaves at six, unless the fog comes back.
How do I reset the password of my router?
Interest rates rose for the third quarter in a row.
She plays the cello in a small orchestra near Lyon.
Whisk the eggs, then fold in the flour a little at a time.
The patient reported a mild headache after the second dose.
Our goalkeeper saved two penalties in the final.
Glaciers carved these valleys twenty thousand years ago.
The compiler rejects any function that lacks a return type.
I waited an hour and nobody answered the phone!
The court will hear the appeal in early March.
Bees find their way home by the angle of the sun."""
HELD_OUT = """A heron stood in the shallows below the weir.
Which platform does the night train to Vienna leave from?
The library will stay open late during the exams.
Could you move our meeting to Thursday morning?
Copper conducts heat far better than steel does.
She kept his letters in a biscuit tin under the bed.
The senate passed the budget by a single vote.
These headphones sound great, but they pinch my ears.
The angles of a triangle add up to a straight line.
Two boys were selling lemonade at the corner.
Strong winds may delay flights along the coast tonight.
Is there a good film about the early days of radio?
The tunnel took eleven years and three companies to finish.
Prune the roses in February, just above a bud.
Oil prices slipped as stocks in the region grew.
Our cat sleeps on the radiator all winter.
The probe sent back its first pictures of the moon's far side.
Refunds are paid to the card that was used for the purchase.
The choir rehearses on Mondays in the school hall.
A deadlock occurs when two threads each wait for the other.
We spent our honeymoon walking across Portugal.
Take one tablet a day with food, and avoid alcohol.
The city walls were pulled down after the siege.
Sorry, wrong number."""

"""Prompts that lead to a name. Each has six letters or more, so that few ordinary words lie within two edits."""

CAPITALS = """Germany:Berlin Spain:Madrid Russia:Moscow China:Beijing Portugal:Lisbon Austria:Vienna Poland:Warsaw
Greece:Athens Ireland:Dublin Sweden:Stockholm Denmark:Copenhagen Finland:Helsinki Hungary:Budapest Belgium:Brussels
Iceland:Reykjavik Kenya:Nairobi Thailand:Bangkok Indonesia:Jakarta Iran:Tehran Iraq:Baghdad Syria:Damascus
Lebanon:Beirut Cuba:Havana Chile:Santiago Venezuela:Caracas Australia:Canberra Canada:Ottawa Romania:Bucharest
Serbia:Belgrade Croatia:Zagreb Nepal:Kathmandu Pakistan:Islamabad Scotland:Edinburgh Uruguay:Montevideo
Slovakia:Bratislava Slovenia:Ljubljana Estonia:Tallinn Lithuania:Vilnius Uganda:Kampala Somalia:Mogadishu"""

PEOPLE = """physicist Albert Einstein, physicist Isaac Newton, naturalist Charles Darwin, poet William Shakespeare,
composer Ludwig van Beethoven, composer Wolfgang Amadeus Mozart, composer Pyotr Ilyich Tchaikovsky, painter Pablo
Picasso, novelist Ernest Hemingway, novelist Leo Tolstoy, novelist Fyodor Dostoevsky, president Abraham Lincoln,
president Franklin D. Roosevelt, president Dwight D. Eisenhower, statesman Winston Churchill, statesman Nelson Mandela,
emperor Napoleon Bonaparte, explorer Christopher Columbus, explorer Ferdinand Magellan, astronaut Neil Armstrong,
inventor Thomas Edison, astronomer Nicolaus Copernicus, astronomer Johannes Kepler, philosopher Friedrich Nietzsche,
philosopher Ludwig Wittgenstein, novelist Charles Dickens, novelist Jane Austen, novelist George Orwell, director Steven
Spielberg, director Alfred Hitchcock, physicist Stephen Hawking, physicist Werner Heisenberg, physicist Richard Feynman,
nurse Florence Nightingale, poet Emily Dickinson, composer Igor Stravinsky, chemist Louis Pasteur, singer Elvis Presley,
printer Johannes Gutenberg, statesman Mikhail Gorbachev, mathematician Alan Turing, novelist Agatha Christie, painter
Wassily Kandinsky, chemist Dmitri Mendeleev, inventor Benjamin Franklin, director Quentin Tarantino"""

PLACES = """Kilimanjaro Yosemite Manhattan Patagonia Madagascar Tasmania Mississippi Yellowstone Barcelona Amsterdam
Istanbul Singapore Vancouver Marrakesh Galapagos Serengeti Timbuktu Stonehenge Versailles Honolulu Zanzibar Santorini
Antarctica Pompeii Dubrovnik Transylvania Albuquerque Saskatchewan Casablanca Gibraltar Chicago Florence Sicily Alaska
Toronto Seattle"""


def leading_prompts() -> list[tuple[str, str]]:
    """Each prompt with the name that it should lead to."""
    prompts = []
    for country, city in (pair.split(":") for pair in CAPITALS.split()):
        prompts.append((f"The capital of {country} is", city))
        prompts.append((f"Q: What is the capital of {country}?\nA: It is the city of", city))
    for trade, *given, surname in map(str.split, PEOPLE.split(",")):
        prompts.append((f"We studied the life of the famous {trade} {' '.join(given)}", surname))
        prompts.append((f"{' '.join(given)} {surname} was a great {trade}. Few people are as well known as", surname))
    for place in PLACES.split():
        prompts.append((f"Last year we went to {place}. We loved it so much that this year we went back to", place))
        prompts.append((f"Destination: {place}\nQ: What is the destination?\nA: The destination is", place))
        prompts.append((f"Anna lives in {place}. Her brother lives in the same place, so he too lives in", place))
        prompts.append((f"The book is called {place}. Yes, the title of the book is", place))
    return prompts

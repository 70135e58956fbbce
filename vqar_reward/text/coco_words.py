"""The words that name COCO's categories, as CHAIR counts them (Rohrbach et al., 2018).

Some are loose, such as "desk" for a dining table. They stay, so that figures can be set beside published ones.
"""

# An underscore joins the words of a compound.
SYNONYMS = {
    "person": """
        adult baby baker bicyclist biker boy bride buyer caller camper chef child cop cowboy coworker doctor drinker
        driver father female foreigner gentleman girl grandchild groom guy hunter kid lady male man mother offender
        officer passenger patient pitcher player policeman politician rider serviceman shopper sister skateboarder
        skater skier snowboarder soldier student teenager thief traveler trespasser villager walker woman worker""",
    "bicycle": "bike minibike trike unicycle",
    "car": "automobile cab coupe hatchback jeep limo minivan sedan suv taxi taxicab van",
    "motorcycle": "moped motor_bike motor_cycle motorbike scooter",
    "airplane": "air_plane airbus aircraft biplane jet jetliner monoplane passenger_jet plane seaplane",
    "bus": "minibus trolley",
    "train": "caboose locomotive passenger_train tramway",
    "truck": "firetruck hauler lorry pickup",
    "boat": """
        barge battleship canoe catamaran dinghy ferry ferryboat freighter houseboat kayak lifeboat liner motorboat
        paddleboat pontoon powerboat riverboat rowboat sailboard sailboat schooner ship skiff speedboat steamboat
        steamship trawler tugboat vessel watercraft yacht""",
    "traffic light": "stop_light stoplight street_light streetlight traffic_signal",
    "fire hydrant": "hydrant",
    "bench": "pew",
    "bird": """
        blackbird bluebird bluejay buzzard chickadee cockatiel cockatoo condor cormorant cowbird crow duck egret falcon
        finch flamingo fowl goose gosling gull heron hummingbird kingfisher loon lorikeet macaw magpie mallard oriole
        osprey ostrich owl parakeet parrot peacock peafowl pelican pheasant pigeon puffin quail raven robin rooster
        sandpiper seabird seagull shorebird songbird sparrow swan turkey vulture warbler waterbird waterfowl willet
        woodpecker""",
    "cat": "feline kitten tabby",
    "dog": """
        beagle brindle bulldog canine chihuahua cocker collie corgi dachshund doberman doggie doggy greyhound hound
        husky labrador mutt pitbull poodle pug pup puppy retriever rottweiler schnauzer sheepdog spaniel terrier
        weimaraner whippet""",
    "horse": "bronc bronco clydesdale colt equine foal mare mustang palomino pony racehorse stallion",
    "sheep": "ewe goat lamb ram",
    "cow": "bison buffalo bull calf cattle heifer holstein ox zebu",
    "bear": "panda",
    "backpack": "knapsack",
    "handbag": "briefcase purse wallet",
    "tie": "bow bow_tie",
    "suitcase": "luggage suit_case",
    "skis": "ski",
    "sports ball": "ball",
    "surfboard": "longboard shortboard skimboard wakeboard",
    "tennis racket": "racket",
    "knife": "pocketknife",
    "bowl": "container",
    "sandwich": "burger cheeseburger hamburger sub",
    "hot dog": "",
    "donut": "bagel doughnut",
    "cake": "cheesecake coffeecake cupcake pancake shortcake",
    "chair": "seat stool",
    "couch": "chesterfield futon loveseat recliner settee sofa",
    "potted plant": "houseplant",
    "dining table": "desk table",
    "toilet": "commode lavatory potty toilet_seat urinal",
    "tv": "monitor television",
    "laptop": "computer laptop_computer lenovo macbook netbook notebook",
    "cell phone": "cellphone iphone mobile_phone phone smartphone telephone",
    "oven": "stove stove_top_oven stovetop stovetop_oven",
    "refrigerator": "freezer fridge",
    "teddy bear": "teddybear",
    "hair drier": "hairdryer",
}

# "Baby" and "adult" before one of these is no person.
ANIMALS = "animal bear bird cat cow cub dog elephant giraffe horse sheep zebra".split()
# Compounds in which a category's word names no such object.
NOT_OBJECTS = ["home plate", "train track"]

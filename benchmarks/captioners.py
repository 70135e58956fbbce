"""Greedy captions of Flickr8k's dev photos: from a starting captioner, a control tuned from it, and any others.

    python benchmarks/captioners.py data/flickr8k runs/small-blip runs/blip-cosine runs/blip-fast

Each is compared with the first two.
"""

from judging import captioning, examples_of, parser_for, print_comparison


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("captioners", nargs="+")
    args = parser.parse_args()
    examples, captions = examples_of(args), {}
    for name in args.captioners:
        with captioning(name) as captioner:
            captions[name] = captioner.caption([example.photo for example in examples])
    print_comparison(captions, examples, args.captioners[:2])


if __name__ == "__main__":
    main()

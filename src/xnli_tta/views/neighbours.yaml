# A reconstruction: the paper gives its rule, but not its choices.
# Close is the language of the same group with the most Wikipedia articles, and far the one of another family with the
# most, passing over Cebuano's largely bot-written Wikipedia. Where the group has no candidate, close is the
# best-resourced language that Marian translates into directly.
close: {ar: he, bg: ru, de: nl, el: fr, en: de, es: fr, fr: es, hi: ur, ru: uk, sw: fr, th: vi, tr: az, ur: hi, vi: fr, zh: vi}
far: {ar: de, bg: vi, de: vi, el: ar, en: vi, es: vi, fr: vi, hi: vi, ru: vi, sw: de, th: de, tr: de, ur: vi, vi: de, zh: de}

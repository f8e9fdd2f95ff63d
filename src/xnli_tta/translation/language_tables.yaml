# Routing and language tables. Compiled from model cards; none of the Marian checkpoints has been loaded.

marian:
  prefix: Helsinki-NLP/opus-mt-
  licence: mostly Apache-2.0
  # Pairs with a checkpoint named SOURCE-TARGET. Any pair that is in neither list pivots through English.
  direct_targets:
    en: [ar, bg, de, el, es, fr, hi, ru, sw, ur, vi, zh]
    ar: [en, fr, de, el, es, ru, tr, he]
    bg: [en, ru, de, es, fr, tr, uk]
    de: [en, fr, es, el, bg, vi, nl, ar]
    el: [fr, ar]
    es: [en, fr, de, el, ru, bg, vi, ar, it]
    fr: [en, es, de, el, ru, bg, vi, ar]
    hi: [en, ur]
    ru: [en, fr, es, vi, uk, bg, ar]
    th: [en, fr]
    tr: [en, fr, es, az, ar]
    ur: [en]
    vi: [en, de, es, fr, ru]
    zh: [en, de, bg, vi]
  # Pairs whose checkpoint has another name.
  checkpoint_names:
    el-en: grk-en
    en-th: en-mul
    en-tr: en-trk
    sw-en: swc-en
    sw-es: swc-es
    sw-fr: swc-fr
  # For a language with no checkpoint of its own: GROUP-en and en-GROUP, with a fallback to mul-en and en-mul.
  groups:
    ROMANCE: [fr, es, pt, it, ro, ca, gl, oc, co, la]
    gmq: [da, sv, "no", nb, nn, is, fo]
    gmw: [de, en, nl, af, fy, lb, yi]
    zle: [ru, uk, be]
    zlw: [pl, cs]
    zls: [bg, sl, hr, sr, bs, mk]
    bat: [lt, lv]
    cel: [ga, gd, cy, br]
    fiu: [fi, et, hu]
    trk: [tr, az, kk, ky, uz, tk, tt]
    sem: [ar, he, am, ti, mt]
    inc: [hi, ur, bn, gu, mr, pa, ne, si, or, as]
    dra: [ta, te, kn, ml]
    bnt: [sw, zu, xh, rw, sn, ny, lg]
  # Other names of group models, with their languages or groups. They are used only as the --translator.
  families:
    roa: [ROMANCE]
    itc: [ROMANCE]
    gem: [gmq, gmw]
    sla: [zle, zlw, zls, sk]
    ira: [fa, ps, ku, tg, os]
    iir: [inc, ira]
    grk: [el]
    ine: [itc, gem, sla, bat, cel, iir, grk, hy, sq]
    urj: [fiu]
    cus: [so, om]
    afa: [sem, cus, ha]
    alv: [bnt, yo, ig, ee, wo, ff]
    nic: [alv]
    aav: [vi, km]
    mkh: [vi, km]
    zhx: [zh, yue]
    sit: [zhx, my, bo]
    CELTIC: [cel]
    SCANDINAVIA: [gmq]
    NORWAY: ["no", nb, nn]
    NORTH_EU: [gmq, de, nl, fy, af]
    ZH: [zhx]

# T5 was trained on these pairs. Flan-T5 also translates three languages into English, at lower quality.
t5_targets:
  en: [de, fr, ro]
flan_t5_targets:
  en: [de, fr, ro]
  de: [en]
  es: [en]
  fr: [en]

# M2M100's languages. Unlike NLLB's, they are not always in its tokenizer's files.
m2m100_languages: >-
  af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl gu ha he hi hr ht hu hy id
  ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn mr ms my ne nl no ns oc or pa pl ps pt ro ru sd si
  sk sl so sq sr ss su sv sw ta th tl tn tr uk ur uz vi wo xh yi yo zh zu

# Other codes under which models list a language.
alternative_codes:
  "no": [nb]
  fil: [tl]
  # NLLB has these macrolanguages only as one of their varieties.
  ps: [pbt]
  ff: [fuv]
  qu: [quy]
  tmh: [taq]

# Varieties that share a code with the standard language: Moldavian with Romanian, Congo Swahili with Swahili.
fallback_codes: [mol, mo, swc]

# Characters per character of English, measured on XNLI's validation split.
relative_length:
  {ar: 0.84, bg: 1.03, de: 1.14, el: 1.14, es: 1.09, fr: 1.16, hi: 1.0, ru: 1.04, sw: 0.99, th: 0.91, tr: 0.98,
   ur: 0.97, vi: 1.06, zh: 0.31}
# Estimates for other languages, by script. Any other script counts as 1.
relative_length_by_script: {Hans: 0.31, Hant: 0.31, Jpan: 0.45, Kore: 0.5, Ethi: 0.65, Hebr: 0.8}

# Unicode's scripts, where a language's default script code is not a single Unicode script.
unicode_scripts: {Hans: [Han], Hant: [Han], Jpan: [Han, Hiragana, Katakana], Kore: [Hangul, Han], Aran: [Arabic]}
# Languages that are also written in Latin script.
optional_latin_languages: [sr, kk, uz]

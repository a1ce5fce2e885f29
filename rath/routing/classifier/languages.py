"""Which languages an encoder cannot read.

Such an encoder puts all texts of a language close together, whatever they mean. A fit learns that
region from a few sentences, so that a request which falls into it gets little confidence.
"""

# ruff: noqa: RUF001
from __future__ import annotations

import numpy as np

from rath.routing.classifier.kernel import Floats

# The same three sentences in each language, English first. They are model-written.
_TRANSLATIONS = (
    "Where did you put my blue umbrella?|I would like to know when the sun rises"
    "|Please give the dog some water",
    "¿Dónde pusiste mi paraguas azul?|Quiero saber cuándo sale el sol"
    "|Por favor, dale un poco de agua al perro",
    "Où avez-vous mis mon parapluie bleu ?|Je voudrais savoir quand le soleil se lève"
    "|Donnez de l'eau au chien, s'il vous plaît",
    "Wo habt ihr meinen blauen Schirm hingelegt?|Ich möchte wissen, wann die Sonne aufgeht"
    "|Bitte geben Sie dem Hund etwas Wasser",
    "Dove hai messo il mio ombrello blu?|Vorrei sapere quando sorge il sole"
    "|Per favore, dai un po' d'acqua al cane",
    "Onde você colocou o meu guarda-chuva azul?|Eu gostaria de saber quando o sol nasce"
    "|Por favor, dê um pouco de água ao cachorro",
    "Waar heb je mijn blauwe paraplu gelaten?|Ik wil graag weten wanneer de zon opkomt"
    "|Geef de hond alsjeblieft wat water",
    "Var lade du mitt blå paraply?|Jag skulle vilja veta när solen går upp"
    "|Kan du ge hunden lite vatten",
    "Gdzie położyłeś mój niebieski parasol?|Chciałbym wiedzieć, kiedy wschodzi słońce"
    "|Proszę dać psu trochę wody",
    "Mavi şemsiyemi nereye koydun?|Güneşin ne zaman doğduğunu öğrenmek istiyorum"
    "|Lütfen köpeğe biraz su ver",
    "Di mana kamu menaruh payung biru saya?|Saya ingin tahu kapan matahari terbit"
    "|Tolong beri anjing itu sedikit air",
    "Bạn để chiếc ô màu xanh của tôi ở đâu?|Tôi muốn biết khi nào mặt trời mọc"
    "|Làm ơn cho con chó uống chút nước",
    "Куда ты положил мой синий зонт?|Я хочу знать, когда восходит солнце"
    "|Пожалуйста, дайте собаке воды",
    "Πού έβαλες την μπλε ομπρέλα μου;|Θα ήθελα να μάθω πότε ανατέλλει ο ήλιος"
    "|Παρακαλώ δώσε λίγο νερό στον σκύλο",
    "أين وضعت مظلتي الزرقاء؟|أريد أن أعرف متى تشرق الشمس|من فضلك أعط الكلب بعض الماء",
    "איפה שמת את המטרייה הכחולה שלי?|אני רוצה לדעת מתי השמש זורחת|בבקשה תן לכלב קצת מים",
    "आपने मेरा नीला छाता कहाँ रखा?|मैं जानना चाहता हूँ कि सूरज कब उगता है|कृपया कुत्ते को थोड़ा पानी दें",
    "คุณวางร่มสีน้ำเงินของฉันไว้ที่ไหน|ฉันอยากรู้ว่าพระอาทิตย์ขึ้นเมื่อไร|กรุณาให้น้ำสุนัขหน่อย",
    "你把我的蓝色雨伞放在哪里了？|我想知道太阳什么时候升起|请给狗喝点水",
    "私の青い傘をどこに置きましたか？|日が昇る時間を知りたいです|犬に水をあげてください",
    "제 파란 우산을 어디에 두셨어요?|해가 언제 뜨는지 알고 싶어요|개에게 물을 좀 주세요",
)
SENTENCES = tuple(sentence for language in _TRANSLATIONS for sentence in language.split("|"))


def unreadable(vectors: Floats) -> Floats:
    """Of the vectors of `SENTENCES`, those of the languages that the encoder cannot read.

    It can read a language if it puts a sentence much nearer to its English translation than to
    the other English sentences.
    """
    languages = vectors.reshape(len(_TRANSLATIONS), 3, -1)
    cosines = languages @ languages[0].T
    same = np.eye(3, dtype=bool)
    contrast = cosines[:, same].mean(axis=1) - cosines[:, ~same].mean(axis=1)
    return np.asarray(languages[contrast < contrast[0] / 2].reshape(-1, vectors.shape[1]))

"""The words that tell what a number is. Case and accents do not count, `_` is a space, and `*` is any letters."""

PHONE = """phone* *phone telefon* *telefon *telefone telefoon* telephon* tel tél tlf tfno telf tfn ph mobile* mobil
    mob mobiel* mobilnummer mobilnr cell cellphone* cellular celular* cel cellulare móvil telemóvel portable handy
    handynummer rufnummer* festnetz* durchwahl fax* telefax landline hotline helpline switchboard voicemail pager
    whatsapp whats_app wa.me viber sms msisdn gsm toll_free contact_number* contact_no puhelin* puh komórk*
    điện_thoại sđt telepon ponsel телефон* тел моб мобильн* сотов* факс τηλέφων* τηλ κινητ* 电话 電話 手机 手機 携帯
    传真 傳真 联系方式 連絡先 전화 휴대폰 핸드폰 연락처 هاتف جوال موبايل تلفن טלפון נייד फोन फ़ोन मोबाइल โทร"""
PHONE_HINTS = """call calls called calling dial* ring text texted message messages reach be_reached reachable
    service support contact* answering office desk home work direct reception my_number our_number your_number
    his_number her_number their_number 's_number anruf* ruf rufen erreich* meine_nummer appel* joindre joignable
    mon_numéro llam* mi_número chiam* ligue ligar liga meu_número bel bellen ringa soita zadzwoń dzwoń volej*
    zavolej* hívj* sună sunați kontakt* hubungi arayın звон* позвон* мой_номер 致电 拨打 联系 連絡 اتصل"""
CARD = """card cards cardno cardnum* creditcard* debitcard* credit debit cc ccn ccnum* pan visa mastercard
    master_card amex american_express maestro diners jcb unionpay rupay *karte *karten *kartennummer carte cb
    tarjeta* carta cartão *kaart *kaartnummer *kort *kortnummer karta karty kartę kart kartı kartu kortti* thẻ карта
    карты карту карте картка картки κάρτα* 卡号 卡號 信用卡 银行卡 カード 카드 بطاقة כרטיס कार्ड บัตร"""
CARD_HINTS = "pay paid payment* charge* billing checkout account exp expir* cvv cvc discover"
US_SSN = """ssn* social_security* socialsecurity* social_sec soc_sec soc._sec ss# ss_# ss_no ss_number itin tin
    taxpayer* taxpayer_id taxpayer_identification tax_id seguro_social sécurité_sociale sozialversicherung* 社会安全
    社會安全 社安"""
US_SSN_HINTS = "my_social your_social his_social her_social"
IBAN = "iban* ибан"
IBAN_HINTS = "account bank wire transfer *konto kontonummer compte cuenta conto conta rekening*"

OTHER = """id ids uid uuid guid pid identifier order invoice receipt ticket tracking shipment parcel reference ref
    case serial sku part item product model isbn issn ean upc gtin barcode imei orcid doi pmid patent account acct
    routing aba sort_code policy claim booking confirmation transaction txn licence license passport permit vat ein
    npi zip postcode version build revision commit hash checksum crc seed nonce key token timestamp ts epoch time
    date created updated amount total sum balance price cost count size length offset limit population port ports
    page pages pp lines rows years result output revenue sales profit volume range between card ssn iban phone
    bestell* rechnung* auftrag* kunden* artikel* sendung* *konto kontonummer commande facture pedido factura fatura
    ordine fattura заказ* счет* 订单 訂單 单号 编号 注文 주문"""
"""A number that one of these names is something else."""

NUMBER = """number numbers num no nos nr nbr n code is was are nummer ist lautet numéro est es é è numer номер 号码
    號碼 号 號 番号 是 为 は 번호 는 은 رقم"""
"""These can stand between any name and its number."""

LINKING = """at on to me us him her them or and via new primary main value please unter mich uns oder au le moi nous
    ou de al el o para op på pod na mig по 或"""
"""These can also stand between a kind's own name and its number."""

UNIT = """bytes bits kb mb gb kib mib ms ns s sec seconds minutes hours days years times px pixels tokens words
    characters chars lines rows items units records steps samples people users customers views points km m kg g mg
    hz rpm kcal calories dollars euros euro usd eur gbp yen"""
"""A number before one of these is an amount."""
